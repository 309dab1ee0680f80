"""TensorFlow graphs as plain nodes. Only `schema` and `graphdef` touch protobuf."""
