# Stage II: in-context tuning. Give model or init, data and out.
trainable: [projection, attention_query, attention_value]
