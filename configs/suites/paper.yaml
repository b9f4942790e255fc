# The tables of the MMICL paper (arXiv 2309.07915). --data holds one folder for each run.
# XL and XXL are its models on InstructBLIP.
runs:
  mme: {}
  mmbench: {}
  winoground: {}
  winoground_mmicl: {data: winoground}
  raven: {}
  flickr30k: {shots: [0, 4]}
  websrc: {shots: [0, 4]}
  vqav2: {shots: [0, 4], images: coco}
  hateful_memes: {shots: [0, 4]}
  vizwiz: {shots: [0, 4]}
  scienceqa: {}
  vsr: {images: coco}
  iconqa: {}
  visdial: {}
  bongard_hoi: {}
  nlvr2: {}
tables:
  Headline benchmarks:
    models: [MMICL-XXL, InstructBLIP, BLIP-2]
    lines:
      MME perception: {run: mme, metric: perception, published: [1381.74, 1212.82, 1293.84]}
      MME cognition: {run: mme, metric: cognition, published: [428.93, 291.79, 290.00]}
      MMBench dev: {run: mmbench, published: [67.9]}
      Winoground text, MMICL's way: {run: winoground_mmicl, metric: text, published: [45]}
      Winoground image, MMICL's way: {run: winoground_mmicl, metric: image, published: [45]}
      Winoground group, MMICL's way: {run: winoground_mmicl, metric: group, published: [43]}
      Winoground group, single pairs: {run: winoground, metric: group}
      Raven IQ: {run: raven, published: [34]}
  Few-shot:
    models: [MMICL-XL, MMICL-XXL]
    lines:
      Flickr30K, 0 shots: {run: flickr30k, metric: cider, shots: 0, published: [82.68, 73.97]}
      Flickr30K, 4 shots: {run: flickr30k, metric: cider, shots: 4, published: [88.31, 88.79]}
      WebSRC, 0 shots: {run: websrc, shots: 0, published: [14.75, 17.05]}
      WebSRC, 4 shots: {run: websrc, shots: 4, published: [14.80, 19.65]}
      VQAv2, 0 shots: {run: vqav2, shots: 0, published: [69.13, 70.30]}
      VQAv2, 4 shots: {run: vqav2, shots: 4, published: [69.16, 70.56]}
      Hateful Memes, 0 shots: {run: hateful_memes, metric: auc, shots: 0, published: [61.12, 62.23]}
      Hateful Memes, 4 shots: {run: hateful_memes, metric: auc, shots: 4, published: [61.12, 64.60]}
      VizWiz, 0 shots: {run: vizwiz, shots: 0, published: [29.92, 24.45]}
      VizWiz, 4 shots: {run: vizwiz, shots: 4, published: [33.16, 50.28]}
  After Stage II:
    models: [MMICL-XL, MMICL-XXL]
    lines:
      VSR: {run: vsr, published: [70.54, 66.45]}
      IconQA, text choices: {run: iconqa, category: choose_txt, published: [52.55, 52.00]}
      IconQA, picture choices: {run: iconqa, category: choose_img, published: [47.27, 60.85]}
      VisDial: {run: visdial, metric: mrr, published: [36.87, 37.98]}
      Bongard-HOI: {run: bongard_hoi, published: [74.20, 67.20]}
  The full context scheme:
    models: [MMICL]
    lines:
      NLVR2: {run: nlvr2, published: [72.45]}
  Language bias in ScienceQA:
    models: [MMICL, InstructBLIP]
    lines:
      Accuracy: {run: scienceqa, published: [82.1, 71.3]}
      Gap on a given split: {run: scienceqa, metric: language_bias_gap, published: [0.9, 21.3]}
      Without minus with a picture: {run: scienceqa, metric: image_gap}
