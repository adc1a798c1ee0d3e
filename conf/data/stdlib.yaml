path: null # a file, folder, glob or list of them; null is the running Python's standard library
val_path: null # files to validate on, in place of the last val_fraction of path
mix: {} # named corpora in place of path: +data.mix.NAME.path=FILES +data.mix.NAME.weight=3
format: text # text (or ready tokens), or chat for records of conversations
tokenizer: bytes # one token per UTF-8 byte; or a Hub name, a tokenizer.json or its folder. Sets the vocabulary
text_field: text # the field of a JSON record, or the Parquet column, that holds the document
token_dtype: uint16 # of a token file with neither a header nor an index: uint8, uint16, uint32, int32, int64 or uint64
document_mask: false # attention and positions restart at each document, and no loss is taken across a boundary
long_chats: drop # what becomes of a conversation of more than seq_len tokens: drop or truncate
chat_date: '2025-01-01' # the day that a chat template takes for today
seq_len: 64 # tokens per sequence
global_batch: 16 # sequences per optimizer step, over all ranks
micro_batch: null # sequences per forward pass on one rank; null is the rank's whole share
val_fraction: 0.1 # this much at the end of the text validates
max_val_tokens: 131072 # a longer validation text is sampled evenly; the sources of a mix share it. null reads it all
new_stage: false # let a resume go on with other data, seq_len or global_batch
