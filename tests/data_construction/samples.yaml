# Every real sample that has images. Give root=$MMICL_SAMPLE_DATA.
shots: [0, 1, 2, 3]
mix: sqrt
sources:
  caltech101: {kind: class_folders, path: caltech101, ways: [2, 3], shots: 1}
  omniglot: {kind: class_folders, path: omniglot, ways: [2, 3], shots: 1, labels: made_up}
  coco: {kind: coco, path: coco_mini}
  coco_instances: {kind: coco_instances, path: coco_mini}
  vqav2: {kind: vqav2, path: vqav2}
  refcoco: {kind: refcoco, path: refcoco/with_images.json}
  vsr: {kind: vsr, path: vsr/with_images.jsonl}
  nlvr: {kind: nlvr, path: nlvr, as_split: train}
  iconqa: {kind: iconqa, path: iconqa}
  scienceqa: {kind: scienceqa, path: scienceqa, splits: test, as_split: train}
  puzzlevqa: {kind: puzzlevqa, path: puzzlevqa}
  raven: {kind: raven, path: raven}
  websrc: {kind: websrc, path: websrc, as_split: train}
  videos: {kind: video_captions, path: videos}
