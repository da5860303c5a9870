from .cache import import_cache as import_cache
from .loaders import (
    build_text_to_image_multiresolution_dataloader as build_text_to_image_multiresolution_dataloader,
)
from .loaders import build_video_multiresolution_dataloader as build_video_multiresolution_dataloader
