from . import context as context
from . import editing as editing
from . import families as families
from . import synthetic as synthetic
from .api.encode import encode as encode
from .api.loader import Loader as Loader
from .api.plan import plan as plan
from .api.scan import scan as scan
from .cache import Cache as Cache
from .catalog import Catalog as Catalog
from .errors import MediaError as MediaError
from .errors import NoSamplesError as NoSamplesError
from .errors import ReelfeedError as ReelfeedError
from .errors import SettingsError as SettingsError
from .errors import StorageError as StorageError
from .loading.mixing import mix as mix
from .media import probe as probe
from .media import read_clip as read_clip
from .media import read_frames as read_frames
from .media import read_image as read_image
from .planning import Plan as Plan

__version__: str
