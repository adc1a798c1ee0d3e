name: none # only metrics.jsonl, which every run writes
