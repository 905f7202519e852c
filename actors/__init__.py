"""The five roles: episodes, rollout, executor, scorer and learner."""

from repairgym.actors.executor.config import ExecutorConfig
from repairgym.actors.executor.worker import Executor
from repairgym.actors.experience import Experience, GroupSize
from repairgym.actors.group import Group, GroupRequest, GroupSummary, SampleReport
from repairgym.actors.learner.config import LearnerConfig, LoraConfig, ObjectiveConfig, SftConfig
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.frozen import EditorConfig, FrozenModel
from repairgym.actors.rollout.frozen import open_policy, resolve_model_path, split_source
from repairgym.actors.scorer.config import ScorerConfig
from repairgym.actors.scorer.worker import Demonstration, Scorer
