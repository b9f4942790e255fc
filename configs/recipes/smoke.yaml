# The quickstart's steps with the random `tiny` model: checks an installation, with no download.
extends: quickstart
model: tiny
scenes: {classes: 12, pictures: 4}
episodes: {episodes: 64}
stage1: {config: tiny-stage1}
stage2: {config: tiny-stage2}
evaluate: {limit: 60}
shapes: {ways: 2, limit: 10}
audits: {limit: 60}
with_scenes: null
