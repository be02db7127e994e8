from .api.dataset import ShardDataset as ShardDataset
from .api.model import Model as Model
from .api.model import load as load
from .api.transformer import Embedder as Embedder
from .commands.chammi import evaluate_chammi as evaluate_chammi
from .commands.demo import demo as demo
from .commands.embed import embed as embed
from .commands.evaluate import evaluate as evaluate
from .commands.export import export as export
from .commands.inspect import inspect as inspect
from .commands.predict import predict as predict
from .commands.profile import profile as profile
from .commands.report import report as report
from .commands.shards import shards as shards
from .commands.train import finetune as finetune
from .commands.train import pretrain as pretrain
from .errors import UserError as UserError

__version__: str
