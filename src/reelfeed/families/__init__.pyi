from .base import Batch as Batch
from .base import Model as Model
from .registry import load as load
from .registry import names as names
from .registry import register as register
from .spec import AudioSpec as AudioSpec
from .spec import Cost as Cost
from .spec import FrameRule as FrameRule
from .spec import ModelSpec as ModelSpec
from .spec import TextPadding as TextPadding

# isort: off
# The built-in families. The registry reads them from here, in this order.
from .wan.t2v import Wan21TextToVideo as Wan21TextToVideo
from .wan.i2v import Wan21ImageToVideo as Wan21ImageToVideo
from .wan.t2v import Wan22TextToVideo as Wan22TextToVideo
from .wan.i2v import Wan22ImageToVideo as Wan22ImageToVideo
from .wan.ti2v import Wan22TextImageToVideo as Wan22TextImageToVideo
from .hunyuan.video import HunyuanVideo as HunyuanVideo
from .hunyuan.video15 import HunyuanVideo15 as HunyuanVideo15
from .mochi.model import Mochi as Mochi
from .flux import Flux as Flux
from .qwen_image import QwenImage as QwenImage
from .qwen_image_edit import QwenImageEdit as QwenImageEdit
from .flux2 import Flux2Klein as Flux2Klein
from .flux2 import Flux2Dev as Flux2Dev
from .z_image import ZImage as ZImage
from .krea2 import Krea2 as Krea2
from .sdxl import Sdxl as Sdxl
from .ltx2.model import Ltx2 as Ltx2
