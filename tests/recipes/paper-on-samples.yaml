# The paper's recipe for a folder that has some of its data sets.
extends: paper-xl
ranks: 2
episodes:
  episodes: 48
  shots: [0, 1, 2]
  sources:
    refcoco: {path: refcoco/with_images.json, images: refcoco}
    vqav2: {images: vqav2}
    flickr30k: null
    diffusiondb: null
    okvqa: null
    stvqa: null
    textvqa: null
    wikiart: null
    gqa: null
    nlvr2: null
    msrvtt: null
    msrvtt_qa: null
    miniimagenet: null
    llava: {images: llava}
stage2: {steps: 2, batch_size: 24, micro_batch_size: 8, log_to: []}
evaluate:
  limit: 4
  runs:
    vqav2: {images: vqav2}
