"""What a policy sees, and how its reply is read."""

from repairgym.envs.feedback.advice import FeedbackModel
from repairgym.envs.agents.agent import AgentEnv
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.context import MAX_FILE_CHARACTERS, around, hides_the_repair, language_of
from repairgym.envs.feedback.editor import EditRequest, Editing, Editor, GREEDY
from repairgym.envs.env import Env
from repairgym.envs.episodes import Episode, EpisodeRequest, generate_if_fits, run_episodes, sample_seeds
from repairgym.envs.feedback.env import FeedbackEnv, feedback_of, hinted
from repairgym.envs.policy import CountTokens, GenerationRequest, Messages, Policy, Turn, estimate_tokens, in_order
from repairgym.envs.repair import RepairEnv, repair_env, statement_of
