# The sources of MIC, mixed by the square root of their sizes. Give root=FOLDER, which holds the
# folders below. `episodes=580000` is the tenth that MMICL was trained on.
mix: sqrt
episodes: 5800000
shots: [0, 1, 2, 3, 4, 5]
sources:
  coco: {kind: coco, path: coco}
  flickr30k: {kind: flickr30k, path: flickr30k}
  diffusiondb: {kind: diffusiondb, path: diffusiondb}
  vqav2: {kind: vqav2, path: vqav2, images: coco}
  okvqa: {kind: okvqa, path: okvqa, images: coco}
  stvqa: {kind: stvqa, path: stvqa}
  textvqa: {kind: textvqa, path: textvqa}
  wikiart: {kind: wikiart, path: wikiart}
  refcoco: {kind: refcoco, path: refcoco, images: coco}
  gqa: {kind: gqa, path: gqa}
  vcr: {kind: vcr, path: vcr}
  nlvr2: {kind: nlvr2, path: nlvr2, shots: [0, 1, 2, 3, 4]}
  msrvtt: {kind: msrvtt, path: msrvtt}
  msrvtt_qa: {kind: msrvtt_qa, path: msrvtt_qa, images: msrvtt}
  miniimagenet: {kind: miniimagenet, path: miniimagenet, labels: made_up, ways: [2, 3, 4, 5], shots: 1}
  llava: {kind: llava, path: llava, images: coco}
