"""`moe rehearse`: the fullest rank of any layout, alone on one device."""
