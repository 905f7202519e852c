"""What a policy sees, and how its reply is read."""

from repairgym.envs.advice import FeedbackModel
from repairgym.envs.agent import AgentEnv
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.context import MAX_FILE_CHARACTERS, PASSAGE_LINES, around, hides_the_repair, language_of, relevance
from repairgym.envs.context import with_context
from repairgym.envs.editor import EditRequest, Editing, Editor, GREEDY
from repairgym.envs.env import Env
from repairgym.envs.episodes import Episode, EpisodeRequest, generate_if_fits, run_episodes, sample_seeds
from repairgym.envs.feedback import FeedbackEnv, feedback_of, hinted
from repairgym.envs.policy import CountTokens, GenerationRequest, Messages, Policy, Turn, estimate_tokens, in_order
from repairgym.envs.repair import RepairEnv, repair_env, statement_of
