# The base of MMICL-XL. Slot and proxies use spare rows of Flan-T5's table.
pretrained: Salesforce/instructblip-flan-t5-xl
slot_id: 32100
max_tokens: 1152
