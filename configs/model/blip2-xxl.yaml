extends: blip2-xl
pretrained: Salesforce/blip2-flan-t5-xxl
