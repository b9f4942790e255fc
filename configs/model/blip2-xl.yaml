pretrained: Salesforce/blip2-flan-t5-xl
slot_id: 32100
max_tokens: 1152
