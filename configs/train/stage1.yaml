# Stage I: align images and text on caption pairs. Give model, data and out.
trainable: [qformer, projection]
