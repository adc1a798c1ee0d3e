"""`moe rehearse`: the first rank of any layout, alone on one device."""
