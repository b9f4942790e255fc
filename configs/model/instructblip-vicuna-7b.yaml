# The table grows to hold slot and proxies, so Stage II trains `embeddings` too.
pretrained: Salesforce/instructblip-vicuna-7b
slot_id: 32001
max_tokens: 1152
