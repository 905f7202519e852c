"""The schema of a recipe."""

from collections.abc import Mapping
from datetime import date
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator
from pydantic.json_schema import SkipJsonSchema

from repairgym.actors import (
    EditorConfig,
    ExecutorConfig,
    FrozenModel,
    LearnerConfig,
    LoraConfig,
    RolloutConfig,
    ScorerConfig,
)
from repairgym.cluster.plan import Demand
from repairgym.common.schema import Record
from repairgym.envs import EnvConfig
from repairgym.jobs.recipes.stages import BASE, DemonstrationsStage, Name, RlStage, Stage, Teacher, TrainedStage
from repairgym.tasks import ReplyFormat

_FOR_PATCHES = {"demonstrations", "samples", "learned", "measured", "by_coverage", "keep_samples", "self_distillation"}
_FOR_SINGLE_REPLIES = {"candidates", "dpo", "rllib", "self_distillation"}


class ScratchModel(Record):
    """A small Llama with random weights."""

    width: int = Field(default=128, ge=8)
    """The size of the hidden states."""
    layers: int = Field(default=4, ge=1)
    """The number of transformer blocks."""
    heads: int = Field(default=4, ge=1)
    """The number of attention heads. `width` must be a multiple of twice this."""
    vocabulary: int = Field(default=1024, ge=258)
    """The largest vocabulary that the model's tokenizer may learn from the training tasks."""

    def llama_config(self, vocabulary: int, end_token: int = 0) -> Any:
        from transformers import LlamaConfig

        return LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=self.width,
            intermediate_size=3 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads,
            max_position_embeddings=4096,
            initializer_range=self.width**-0.5 / 2,
            tie_word_embeddings=True,
            bos_token_id=None,
            eos_token_id=end_token,
        )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        return self


class WeightedSource(Record):
    """One of several sources of training tasks."""

    source: str
    """A file or folder of tasks, a benchmark, or `builtin:NAME`."""
    weight: float | None = Field(default=None, gt=0)
    """Its share of training, against the others. If no source has one, every task is drawn equally often."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_name(cls, data: Any) -> Any:
        return {"source": data} if isinstance(data, str) else data


class TasksConfig(Record):
    """The tasks that a run trains and evaluates on."""

    train: Annotated[
        Annotated[str, Tag("source")] | Annotated[tuple[WeightedSource, ...], Field(min_length=1), Tag("sources")],
        Discriminator(lambda given: "sources" if isinstance(given, list | tuple) else "source"),
    ]
    """The training tasks: a file or folder of tasks, a benchmark, or `builtin:NAME`. A list mixes several."""
    held_out: Annotated[float, Field(gt=0)] | str = Field(default=0.1, union_mode="left_to_right")
    """The tasks to evaluate on: how many of `train` to hold out (below 1, a share), or a source of their own."""
    held_out_since: date | None = None
    """Holds out the tasks of `train` from this date on, such as 2025-01-31, in place of a share."""
    validation: Annotated[float, Field(gt=0)] | str | None = Field(default=None, union_mode="left_to_right")
    """The tasks by which a stage's `validation` chooses a checkpoint: a count, a share or a source, as `held_out`."""
    inject: int | None = Field(default=None, ge=1)
    """Treats all but `benchmarks` as correct programs, and makes up to this many buggy tasks of each."""
    benchmarks: dict[Name, str] = Field(default_factory=dict)
    """More sources of tasks, by name, on which every policy is also evaluated."""

    @model_validator(mode="after")
    def _has_one_split(self) -> Self:
        if self.held_out_since is not None and isinstance(self.held_out, str):
            raise ValueError("held_out_since: it splits `train`, so `held_out` cannot be a source of its own")
        return self


class BaseStage(Record):
    """How the untrained model is evaluated."""

    formats: tuple[ReplyFormat, ...] = Field(default=("whole", "edits", "diff"), min_length=1)
    """Reply formats to try. The untrained model is scored in the one that does best on `trial_tasks` tasks."""
    trial_tasks: int = Field(default=32, ge=1)
    """How many training tasks each of `formats` is tried on. With one format, there is no trial."""


class ClusterConfig(Record):
    """The Ray cluster that a run uses."""

    address: str | None = None
    """The address of a Ray cluster to join. By default RAY_ADDRESS; without that, the run starts its own Ray."""
    dashboard: bool = True
    """Whether to serve Ray's dashboard, when the run starts its own Ray."""
    wait_seconds: float = Field(default=0, ge=0)
    """How long to wait for an autoscaler or other jobs to make room. With 0, a run that does not fit fails."""
    expected_gpus: int = Field(default=0, ge=0)
    """How many GPUs `gpus: auto` plans for if there are none yet or the run waits for more. 0 allows a CPU run."""
    gpu_memory_gib: float | None = Field(default=None, gt=0)
    """The memory of one GPU that the plan assumes. By default what the GPUs have, or 80 if there are none."""
    max_restarts: int = Field(default=3, ge=0)
    """How many times the run may restart from the same checkpoint after losing its learner."""


class LoggingConfig(Record):
    """What a run records beside `metrics.jsonl`."""

    tensorboard: bool = True
    """Whether metrics are also logged to `tensorboard/` in the run folder."""
    wandb_project: str | None = None
    """A Weights & Biases project to which metrics are also logged."""
    groups_per_step: int = Field(default=4, ge=0)
    """How many groups (a task and its samples) of each step are written to `samples.jsonl`."""


class Recipe(Record):
    """All that defines a run: its model, tasks, stages and workers."""

    version: Literal[1] = 1
    """The version of the recipe format."""
    shipped: SkipJsonSchema[str | None] = None
    """The shipped recipe that this one was loaded from. It is no setting: it tells which values are the user's own."""
    run_dir: Annotated[str, Field(pattern="://")] | Path = Field(union_mode="left_to_right")
    """The folder for all that the run writes: a path, s3://BUCKET/PATH or gs://BUCKET/PATH."""
    seed: int = Field(default=0, ge=0)
    """The random seed for new weights, the order of tasks and every sample."""
    model: str | None = None
    """The model to train, as a Hugging Face name or a folder. Give this or `scratch`."""
    scratch: ScratchModel | None = None
    """The shape of a small model with random weights, which is trained in place of `model`."""
    context_tokens: int | None = Field(default=None, ge=1)
    """Extends the model's context to this many tokens by YaRN, if it is shorter. The trained model keeps that."""
    tasks: TasksConfig
    """The tasks to train and evaluate on."""
    env: EnvConfig = EnvConfig()
    """The form and the limits of the policy's prompts and replies."""
    editor: EditorConfig | None = None
    """A frozen model that edits code. With one, the policy writes feedback and the editor writes the patch."""
    adviser: FrozenModel | None = None
    """A frozen feedback model that speaks to the agent after each turn in which its tests failed."""
    base: BaseStage = BaseStage()
    """The evaluation of the untrained model."""
    stages: tuple[Annotated[Stage, Field(discriminator="kind")], ...] = Field(min_length=1)
    """The stages of the run, in the order in which they run."""
    gpus: Literal["auto"] | Annotated[int, Field(ge=0)] | None = None
    """How many GPUs to divide between the roles whose own `gpus` is not set. `auto` divides all of them."""
    rollout: RolloutConfig = RolloutConfig()
    """The workers that sample replies from the policy."""
    executor: ExecutorConfig = ExecutorConfig()
    """The workers that run tests, and their sandbox."""
    scorer: ScorerConfig = ScorerConfig()
    """The workers that compute rewards."""
    learner: LearnerConfig = LearnerConfig()
    """The DeepSpeed ranks that train the model."""
    cluster: ClusterConfig = ClusterConfig()
    """The Ray cluster that the run uses."""
    logging: LoggingConfig = LoggingConfig()
    """What is recorded beside `metrics.jsonl`."""

    @property
    def named_stages(self) -> dict[str, Stage]:
        return {stage.label: stage for stage in self.stages}

    @property
    def rl_stages(self) -> list[RlStage]:
        return [stage for stage in self.stages if isinstance(stage, RlStage)]

    @property
    def order(self) -> list[str]:
        """The stages' names in running order. `base` comes after the editor stages, since it needs their editor."""
        names, num_editors = list(self.named_stages), sum(stage.output == "editor" for stage in self.stages)
        return [*names[:num_editors], BASE, *names[num_editors:]]

    @property
    def demands(self) -> list[Demand]:
        return [
            self.rollout.demand("rollout"),
            *([self.editor.rollout.demand("editor")] if self.editor else []),
            *([self.adviser.rollout.demand("adviser")] if self.adviser else []),
            *(teacher.rollout.demand("teacher") for teacher in self.local_teachers[:1]),
            self.executor.demand,
            self.executor.episode_demand(self.has_agent, self.rollout.workers),
            Demand("scorer", self.scorer.workers, self.scorer.cpus, self.scorer.gpus),
            Demand("learner", self.learner.ranks, self.learner.cpus, self.learner.gpus),
        ]

    @property
    def is_synchronous(self) -> bool:
        """Whether sampling and learning always take turns."""
        return not any(stage.max_staleness for stage in self.rl_stages)

    @property
    def has_agent(self) -> bool:
        """Whether the patches come from an agent, which is the editor if there is one and otherwise the policy."""
        return (self.editor or self).env.agent is not None

    @property
    def local_teachers(self) -> list[Teacher]:
        """The teachers that run in the cluster, and not behind an endpoint."""
        return [self.section(key.removesuffix(".rollout")) for key in self.keys_of("teacher")]

    def keys_of(self, role: str) -> list[str]:
        """The dotted keys of the settings of a role's workers. Only the teachers can have several."""
        if role != "teacher":
            return [f"{role}.rollout" if role in ("editor", "adviser") else role]
        teachers = {stage.label: stage.teacher for stage in self.stages if isinstance(stage, DemonstrationsStage)}
        return [f"stages.{name}.teacher.rollout" for name, each in teachers.items() if each and each.endpoint is None]

    def section(self, key: str) -> Any:
        """The value under a dotted key, in which stages and rewards go by their names."""
        node: Any = self
        for part in filter(None, key.split(".")):
            node = _part_of(node, part)
        return node

    def is_set(self, key: str) -> bool:
        """Whether the recipe gives this setting, rather than leaving it at its default."""
        parent, _, name = key.rpartition(".")
        return name in self.section(parent).model_fields_set and self.section(key) is not None

    def with_settings(self, settings: Mapping[str, Any], *, validate: bool = True) -> Self:
        """A copy with other values under these dotted keys. They then count as set."""
        recipe = self
        for key, value in settings.items():
            recipe = _with_setting(recipe, key.split("."), value)
        if validate:
            type(self).model_validate(recipe.model_dump())
        return recipe

    def as_stored(self) -> dict[str, Any]:
        """Every setting, as plain data. While `gpus` has yet to be divided, those that it may decide are left out."""
        data = self.model_dump(mode="json")
        if self.gpus is None:
            return data
        roles = ["learner", "scorer", "rollout", *filter(self.section, ("editor", "adviser")), "teacher"]
        for key in chain.from_iterable(map(self.keys_of, roles)):
            node = data
            for part in key.split("."):
                node = node[list(self.named_stages).index(part)] if isinstance(node, list) else node[part]
            for name in node.keys() - self.section(key).model_fields_set:
                del node[name]
        return data

    @property
    def editor_stage(self) -> str | None:
        """The stage that trains the editor in use, if one does."""
        is_ours = self.editor is not None and self.editor.endpoint is None and self.editor.model in self.named_stages
        return self.editor.model if self.editor and is_ours else None

    def parent_of(self, name: str) -> str:
        """The stage whose model this one takes."""
        return self.named_stages[name].parent(self._before(name))

    def data_of(self, name: str) -> str | None:
        """The stage that makes this one's training data."""
        return self.named_stages[name].data_stage(self._before(name))

    def judged_on(self, name: str) -> str | None:
        """The stage that makes the held-out patches on which this one's reward model is judged."""
        return self.named_stages[name].held_out_stage(self._before(name))

    def inputs_of(self, name: str) -> list[str]:
        """The stages that must finish before this one. The first gives its model."""
        stage = self.named_stages.get(name)
        if stage is None:
            return [self.editor_stage] if self.editor_stage else []
        editor = None if stage.output == "editor" else self.editor_stage
        others = [
            *dict.fromkeys([self.data_of(name), self.judged_on(name)]),
            *(model for _, model in stage.reward_models),
            editor,
        ]
        return [self.parent_of(name), *(other for other in others if other and other in self.named_stages)]

    def _before(self, name: str) -> dict[str, Stage]:
        return dict(takewhile(lambda pair: pair[0] != name, self.named_stages.items()))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.model is None) == (self.scratch is None):
            raise ValueError("give either `model` or `scratch`")
        names = [BASE, "tasks", *(stage.label for stage in self.stages)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"stages: the name {name!r} is taken; give the stage another `name`")
        if self.editor_stage and self.named_stages[self.editor_stage].output != "editor":
            raise ValueError(f"editor.model: {self.editor_stage!r} is not an editor stage")
        if self.editor is not None and (self.env.entry_point or self.env.agent):
            key = "entry_point" if self.env.entry_point else "agent"
            raise ValueError(f"env.{key}: that environment makes patches, so it cannot go with an `editor`")
        if self.adviser is not None and not (self.env.agent and self.env.agent.hears_feedback):
            raise ValueError(
                "adviser: it speaks after the tool `test` has failed, so env.agent needs that tool of ours"
            )
        ahead = [stage.label for stage in self.rl_stages if stage.max_staleness]
        if self.rollout.sleep and ahead:
            raise ValueError(f"stages.{ahead[0]}.max_staleness: with rollout.sleep, sampling and learning take turns")
        for name, stage in self.named_stages.items():
            self._check_purpose(name, stage.features)
            if stage.validated_by and self.tasks.validation is None:
                raise ValueError(f"stages.{name}.validation: set tasks.validation, to say which tasks it evaluates on")
            earlier = self._before(name)
            try:
                stage.check(earlier)
            except ValueError as error:
                raise ValueError(f"stages.{name}.{error}") from None
            for role, model in stage.reward_models:
                if model in names and (model not in earlier or earlier[model].kind != f"{role}_reward"):
                    raise ValueError(f"stages.{name}.rewards: {model!r} is not an earlier {role}_reward stage")
        return self

    def _check_purpose(self, name: str, features: set[str]) -> None:
        """With an `editor` the policy writes feedback, and without one it writes patches."""

        def refuse(misfits: set[str], reason: str) -> None:
            if features & misfits:
                raise ValueError(f"stages.{name}: `{min(features & misfits)}` is for {reason}")

        if self.editor is None:
            refuse({"editor", "correct_wrong", "leak"}, "feedback, and needs the recipe's `editor`")
        else:
            refuse(_FOR_PATCHES, "patches, but with an `editor` there is feedback")
        if self.env.agent is not None:
            refuse(_FOR_SINGLE_REPLIES, "single replies, so it cannot go with env.agent")
        if self.editor is not None and self.has_agent:
            refuse({"editor", "rllib"}, "single replies, but the editor is an agent")
        if self.env.agent is not None and self.env.agent.external and self._imitates_references(name):
            remedy = "use a `demonstrations` stage with a `teacher` or a `file`, and no `references`"
            raise ValueError(f"stages.{name}: an external agent cannot imitate the tasks' references; {remedy}")
        if "self_distillation" in features and "feedback" not in (self.env.template or "feedback"):
            raise ValueError(f"stages.{name}.self_distillation: env.template must show {{{{ feedback }}}}")
        if self.env.entry_point is not None and "rllib" in features:
            raise ValueError(f"stages.{name}: RLlib's episodes have one turn, so it takes no env.entry_point")

    def _imitates_references(self, name: str) -> bool:
        stage = self.named_stages[name]
        if stage.kind == "demonstrations":
            return stage.references or not (stage.teacher or stage.file)
        return stage.kind == "sft" and self.data_of(name) is None


def _part_of(node: Any, name: str) -> Any:
    if isinstance(node, tuple):
        return {each.label: each for each in node}[name]
    return node.setting(name) if isinstance(node, TrainedStage) else getattr(node, name)


def _with_setting(node: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    if isinstance(node, tuple):
        return tuple(_with_setting(each, rest, value) if each.label == name else each for each in node)
    if rest:
        part = _part_of(node, name)
        if part is None and name == "lora":
            part = LoraConfig()
        value = _with_setting(part, rest, value)
    return node.model_copy(update={name: value})
