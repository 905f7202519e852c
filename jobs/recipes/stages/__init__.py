"""The kinds of stage: the settings of each, which earlier stages it takes its inputs from, and how it checks them."""

from repairgym.jobs.recipes.stages.base import BASE, Name, StageConfig
from repairgym.jobs.recipes.stages.data import CandidatesStage, DemonstrationsStage, SamplesStage, Teacher
from repairgym.jobs.recipes.stages.reward_models import LineRewardStage, RewardModelStage, SequenceRewardStage
from repairgym.jobs.recipes.stages.rl import GrpoStage, PpoStage, RllibStage, RlStage
from repairgym.jobs.recipes.stages.supervised import DpoStage, EditorStage, OwnModelStage, SftStage
from repairgym.jobs.recipes.stages.trained import TrainedStage

ScoredStage = RlStage | CandidatesStage
_Trained = SftStage | DpoStage | PpoStage | GrpoStage | SequenceRewardStage | LineRewardStage | EditorStage
Stage = _Trained | RllibStage | DemonstrationsStage | SamplesStage | CandidatesStage
