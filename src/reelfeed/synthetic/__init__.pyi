from .datasets import dataset as dataset
from .footage import save_tiny_model as save_tiny_model
from .latent_samples import latents as latents
