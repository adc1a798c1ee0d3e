path: null # a file, folder, glob or list of them; null is the running Python's standard library
tokenizer: bytes # one token per UTF-8 byte; or a Hub name, a tokenizer.json or its folder. Sets the vocabulary
text_field: text # the field of a JSON record, or the Parquet column, that holds the document
token_dtype: uint16 # of a .bin token file with neither a header nor an .idx: uint16 or uint32
seq_len: 64 # tokens per sequence
global_batch: 16 # sequences per optimizer step, over all ranks
micro_batch: null # sequences per forward pass on one rank; null is the rank's whole share
val_fraction: 0.1 # this much at the end of the text validates
max_val_tokens: 131072 # a longer validation text is sampled evenly; null reads it all
