extends: instructblip-xl
pretrained: Salesforce/instructblip-flan-t5-xxl
