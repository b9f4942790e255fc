extends: instructblip-vicuna-7b
pretrained: Salesforce/instructblip-vicuna-13b
