pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
