"""The small models that search runs through onnxruntime: embedders and rerankers."""
