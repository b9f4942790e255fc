pretrained: Salesforce/blip2-flan-t5-xl
slot_id: 32100
