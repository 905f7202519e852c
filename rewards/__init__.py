"""The rewards, which turn verdicts and text into numbers, and the reward models and their data."""

from repairgym.rewards.attempt import Attempt, Credit, Reward, Score, with_verdicts
from repairgym.rewards.models.calibration import Calibration
from repairgym.rewards.models.examples import Change, PatchExample, Ranking, Reads, SpanExample, Target, TaskExamples
from repairgym.rewards.models.examples import change_of, preamble_of, span_texts
from repairgym.rewards.models.model_card import CARD_FILE, HEAD_FILE, ModelCard
from repairgym.rewards.registry import AUDITED_KINDS, ExecutionReward, ModelReward, RewardConfig
from repairgym.rewards.rules import CreditRule, check_rule, execution_reward, leak_of, needs_unrepaired, verdict_reward
from repairgym.rewards.rules import with_unrepaired
