"""Single model files, as ComfyUI and the models' makers write them: what they hold, and under which names."""
