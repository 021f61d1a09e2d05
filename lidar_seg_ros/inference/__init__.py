"""`Segmenter`, its pipelines and its result."""
