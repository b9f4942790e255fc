# Wordings of the generated tasks, model-written. The splits share none. The held-out pairs and
# matrices are worded by their benchmarks.
which:
  train:
    - "Which image shows the [thing]?"
    - "Find the [thing]."
    - "Where is the [thing]?"
    - "In which image is the [thing]?"
    - "Name the image with the [thing]."
    - "The [thing] is in which image?"
  validation: ["Which image has the [thing]?", "Point to the [thing]."]
  test: ["Which image contains the [thing]?", "Pick the image of the [thing]."]
same:
  train:
    - "Do they show the same kind of thing?"
    - "Are {image_0} and {image_1} alike?"
    - "Is it the same thing in both?"
    - "Are the two of one class?"
  validation: ["Are they of the same sort?", "Is {image_1} like {image_0}?"]
  test: ["Do both show the same sort of thing?", "Does {image_0} match {image_1}?"]
odd:
  train:
    - "Which image is the odd one out?"
    - "Which image is different?"
    - "Find the image that does not belong."
    - "Which one is not like the others?"
    - "Name the image that differs."
  validation: ["Which image does not fit?", "Point to the odd image."]
  test: ["Which image is unlike the rest?", "Pick the image that stands out."]
frames:
  train:
    - "The figure grows. Which image comes [end]?"
    - "It gets bigger over time. Which frame is the [end]?"
    - "Find the [end] frame of this growing shape."
  validation: ["The shape is growing. Which image is [end]?", "It swells. Name the [end] image."]
  test: ["The shape becomes larger. Which image was taken [end]?", "It grows. Pick the [end] image."]
naming:
  train: ["What is this?", "It shows a", "Name it:"]
  validation: ["What is shown?", "This is a"]
  test: ["What does it show?", "It is a"]
rule:
  train: ["Label:", "Word:", "Class:"]
  validation: ["Name:", "Kind:"]
  test: ["Tag:", "Group:"]
pair:
  train:
    - 'Is this "[caption]"? Answer yes or no.'
    - 'Does it show [caption]? Answer:'
    - 'Does the caption "[caption]" fit? Yes or no:'
matrix:
  train:
    - "{image_0} to {image_2} start a 2 by 2 grid. Does {image_3} complete it? Answer yes or no."
    - "Row by row, does {image_3} finish the pattern? Answer:"
    - "They fill a grid. Is {image_3} the right last one? Yes or no:"
colour:
  train: ["Is it [word]?", "Is the figure [word]? Answer yes or no.", "Is its colour [word]? Answer:"]
  validation: ["Is the shape [word]? Please answer yes or no."]
  test: ["Is the object [word]? Please answer yes or no."]
shape:
  train: ["Is it a [word]?", "Is the figure a [word]? Answer yes or no.", "Do you see a [word]? Answer:"]
  validation: ["Is this a [word]? Please answer yes or no."]
  test: ["Is there a [word]? Please answer yes or no."]
