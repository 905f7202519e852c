"""Settings of the learner and of its objectives."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from repairgym.common.schema import Record, suggest

_Advantage = Literal["standardized", "centered", "leave_one_out", "mean_normalized"]
_PolicyLoss = Literal["clipped", "gspo", "cispo"]
"""The names of the files in `objectives/advantages/` and in `objectives/policy_losses/`."""


def _ours_or_a_function(ours: Any) -> BeforeValidator:
    def check(name: object) -> object:
        if name not in get_args(ours) and not re.fullmatch(r"[\w.]+:\w+", str(name)):
            hint = suggest(str(name), list(get_args(ours)))
            raise ValueError(f"{name!r} is neither built in nor of the form module:function; {hint}")
        return name

    return BeforeValidator(check)


class LoraConfig(Record):
    """A LoRA adapter, which is trained in place of the model's weights."""

    rank: int = Field(default=16, ge=1)
    """The rank of each adapter's two matrices."""
    alpha: float = Field(default=32, gt=0)
    """The adapter is scaled by this over `rank`."""
    modules: tuple[str, ...] | None = None
    """The layers to adapt. By default all linear ones but the output head, routers and routed experts."""
    quantization: Literal["none", "nf4"] = "none"
    """`nf4` is QLoRA: the learner holds the frozen linear layers in 4 bits."""


class LearnerConfig(Record):
    """The DeepSpeed ranks that train the model."""

    ranks: int = Field(default=1, ge=1)
    """The learner's processes, each with at most one GPU."""
    sequence_parallel: int = Field(default=1, ge=1)
    """How many ranks divide each micro-batch's tokens between them. It must divide `ranks` and the model's heads."""
    expert_parallel: int = Field(default=1, ge=1)
    """How many ranks divide each layer's experts between them. It must divide `ranks`, and implies ZeRO-2."""
    cpus: float | None = Field(default=None, gt=0)
    """Cores reserved for each rank. By default the roles share the machine's."""
    gpus: float = Field(default=0, ge=0, le=1)
    """GPUs for each rank. A share of one leaves the rest of its GPU to other roles."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on GPUs and float32 on CPUs."""
    zero_stage: Literal[0, 1, 2, 3] = 0
    """DeepSpeed's ZeRO stage. In bfloat16, 0 is run as 1, which keeps the float32 copy of the weights."""
    gather_ranks: int | None = Field(default=None, ge=2)
    """Under ZeRO-3, each set of this many ranks, such as a node's, keeps a copy of the weights to gather from."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What is kept in CPU memory; `all` adds the parameters. They imply a `zero_stage` of 2 and of 3."""
    gradient_checkpointing: bool = False
    """Saves most of the memory for activations, at the cost of one more forward pass."""
    offload_activations: bool = False
    """Keeps each layer's input in host memory until the backward pass. It implies `gradient_checkpointing`."""
    mlp_tile_tokens: int | None = Field(default=None, ge=1)
    """Computes each MLP for this many tokens at a time, and again in the backward pass. By default all at once."""
    lora: LoraConfig | None = None
    """Trains an adapter, and leaves the weights frozen."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """A rank's most tokens in one pass, beside one prompt. By default what fits, and on a CPU at most 4,096."""
    share_prefixes: bool = True
    """False gives each sample a row of its own, with the model's own attention and logits."""
    flash_attention: bool = True
    """On a GPU in bfloat16, shared prompts use FlashAttention. False uses masked blocks, as on a CPU."""
    fused_kernels: bool = True
    """On a GPU, fused kernels compute the norms, gates, rotary embeddings and the output head's softmax."""
    deadline_seconds: float = Field(default=3600, gt=0)
    """The limit for any one call, such as a step or a save."""

    @property
    def dtype(self) -> str:
        if self.precision != "auto":
            return self.precision
        return "bfloat16" if self.gpus else "float32"

    @property
    def replicas(self) -> int:
        """How many different micro-batches the ranks work on at a time."""
        return self.ranks // self.sequence_parallel

    @property
    def token_budget(self) -> int:
        return self.micro_batch_tokens or 4096

    @model_validator(mode="before")
    @classmethod
    def _add_implied_settings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if stage := {"optimizer": 2, "all": 3}.get(str(data.get("offload"))):
            data = {"zero_stage": stage, **data}
        if data.get("expert_parallel", 1) != 1:
            data = {"zero_stage": 2, **data}
        if data.get("offload_activations") is True:
            data = {"gradient_checkpointing": True, **data}
        return data

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.ranks > 1 and 0 < self.gpus <= 0.5:
            raise ValueError("gpus: two ranks cannot be on one GPU, so each needs more than half of one")
        lowest = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        if self.zero_stage < lowest:
            raise ValueError(f"offload: {self.offload} needs a zero_stage of at least {lowest}")
        if self.zero_stage == 3 and self.lora is not None and self.lora.quantization != "none":
            raise ValueError("lora.quantization: 4-bit weights cannot be sharded, so it needs a zero_stage below 3")
        return self

    @model_validator(mode="after")
    def _divides_its_work(self) -> Self:
        sizes = {"sequence_parallel": self.sequence_parallel, "expert_parallel": self.expert_parallel}
        for name, size in (sizes | {"gather_ranks": self.gather_ranks}).items():
            if size is not None and self.ranks % size:
                raise ValueError(f"{name}: {size} does not divide `ranks`, which is {self.ranks}")
        if self.sequence_parallel > 1 and not self.share_prefixes:
            raise ValueError("sequence_parallel: it divides a prefix tree, so it needs `share_prefixes`")
        if self.expert_parallel > 1 and self.zero_stage == 3:
            raise ValueError("expert_parallel: it divides the weights in place of ZeRO-3, so use a zero_stage of 2")
        if self.expert_parallel > 1 and self.lora is None and self.zero_stage != 2:
            raise ValueError("expert_parallel: training the experts needs a zero_stage of 2")
        if self.gather_ranks is not None and self.zero_stage != 3:
            raise ValueError("gather_ranks: only ZeRO-3 gathers weights, so it needs a zero_stage of 3")
        if self.offload_activations and not self.gradient_checkpointing:
            raise ValueError("offload_activations: it needs `gradient_checkpointing`")
        return self


class Optimization(Record):
    """The optimizer and its learning-rate schedule, which every objective has."""

    steps: int = Field(default=1, ge=1)
    """The length of the schedule. A stage fills it in once it knows the size of its data."""
    lr: float = Field(default=1e-5, gt=0)
    """The peak learning rate."""
    warmup_steps: int = Field(default=0, ge=0)
    """The learning rate rises linearly over this many steps."""
    final_lr_share: float = Field(default=1.0, ge=0, le=1)
    """The learning rate falls along a cosine to this share of `lr`."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has no momentum."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The weight decay, which applies to matrices only."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm. 0 does not clip."""


class SftConfig(Optimization):
    """Supervised fine-tuning on demonstrations."""

    kind: Literal["sft"] = "sft"


class DpoConfig(Optimization):
    """Direct preference optimization. Each group is a chosen reply and a rejected one."""

    kind: Literal["dpo"] = "dpo"
    beta: float = Field(default=0.1, gt=0)
    """A higher value keeps the policy nearer to the reference."""


class PolicyGradient(Optimization):
    """The settings that PPO and GRPO share."""

    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature. Training samples from the whole distribution, so there is no top-p or top-k."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each step's samples."""
    minibatches: int = Field(default=1, ge=1)
    """Optimizer steps in each epoch over a step's samples."""
    skip_tied_groups: bool = False
    """Leaves out groups whose samples all got one reward, unless every group did. They rank no reply above another."""
    clip: float = Field(default=0.2, gt=0)
    """A token's probability ratio is clipped to within this of 1."""
    clip_high: float | None = Field(default=None, gt=0)
    """A range of its own for ratios above 1. By default `clip`."""
    policy_loss: Annotated[_PolicyLoss | str, _ours_or_a_function(_PolicyLoss)] = "clipped"
    """PPO's clipped loss, GSPO's with one ratio for a whole reply, or CISPO's, in which no token loses its gradient.

    Your own is named as `module:function`.
    """
    loss_average: Literal["token", "sequence", "sum"] = "token"
    """The loss is the mean over all tokens, the mean over replies of each one's mean, or that of each one's sum."""
    kl_coefficient: float = Field(default=0.02, ge=0)
    """The weight of the KL penalty. With 0, no reference model is kept."""
    max_correction: float = Field(default=2.0, ge=1)
    """The cap on each token's importance weight, which corrects for the gap between sampler and learner."""
    correction: Literal["truncate", "mask"] = "truncate"
    """With `mask`, a token has no loss if its importance weight is above `max_correction` or below its inverse."""
    self_distillation: float = Field(default=0.0, ge=0)
    """A failed reply's advantages gain this times the change in each token's log-probability, given test feedback."""
    max_logprob_gap: float = Field(default=0.1, gt=0)
    """The run stops if sampler and learner, at the same weights, differ by more than this on average."""

    @property
    def clips(self) -> tuple[float, float]:
        """How far a ratio may fall below 1, and how far it may rise above."""
        return self.clip, self.clip_high or self.clip

    @property
    def has_users_code(self) -> bool:
        return ":" in self.policy_loss


class PpoConfig(PolicyGradient):
    """PPO, with a critic and generalised advantage estimation."""

    kind: Literal["ppo"] = "ppo"
    critic: Literal["separate", "shared"] = "separate"
    """A copy of the model with a value head, or a value head on the policy's own trunk."""
    critic_lr: float | None = Field(default=None, gt=0)
    """By default `lr`."""
    value_coefficient: float = Field(default=0.5, ge=0)
    """The weight of the value loss."""
    critic_warmup_steps: int = Field(default=0, ge=0)
    """For this many of the `steps`, only the critic learns."""
    value_clip: float = Field(default=0.2, gt=0)
    """In the value loss, a value is clipped to within this of its old one."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each token."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """1 trusts the rewards that follow a token, and 0 the critic's next value."""
    gae_horizon: float | None = Field(default=None, gt=0)
    """Raises `gae_lambda` for long replies, so that a reward reaches back over this many times a reply's length."""
    center: Literal["batch", "group"] = "batch"
    """Advantages have mean 0 over the batch, or over each task's samples."""
    kl_target: float | None = Field(default=0.1, gt=0)
    """The KL, in nats a token, that `kl_coefficient` is adapted to reach. With None the coefficient is fixed."""
    kl_horizon: int = Field(default=10_000, ge=1)
    """The number of samples over which `kl_coefficient` adapts."""


class GrpoConfig(PolicyGradient):
    """GRPO, which compares each reward with the others of its group and needs no critic."""

    kind: Literal["grpo"] = "grpo"
    advantage: Annotated[_Advantage | str, _ours_or_a_function(_Advantage)] = "standardized"
    """A reward less its group's mean, over the group's spread; not divided by it; or less the mean of the others.

    `mean_normalized` divides by the group's mean absolute reward, so a rare success counts as much as many common ones.
    Your own is named as `module:function`.
    """

    @property
    def has_users_code(self) -> bool:
        return ":" in self.advantage or super().has_users_code


class RankingConfig(Optimization):
    """Trains a scalar head to order each group's samples as their rewards do."""

    kind: Literal["ranking"] = "ranking"
    regression: float = Field(default=1.0, ge=0)
    """The weight of the squared error, beside the ranking loss."""
    head_lr: float | None = Field(default=None, gt=0)
    """By default `lr`."""
    keep_head: bool = False
    """Goes on training the head of the reward model that the stage starts from. Otherwise a new head starts at 0."""
    pooling: Literal["last", "mean"] = "last"
    """The score is the head's output after the last token, or its mean over the tokens."""
    likelihood: float = Field(default=0.0, ge=0)
    """The score adds this times the language model's log-probability of the sample."""
    imitation: float = Field(default=0.0, ge=0)
    """The weight of a language-model loss on the samples whose reward is near 1."""


class SpanRankingConfig(RankingConfig):
    """The same for the spans of a patch, which by default are only ranked."""

    regression: float = Field(default=0.0, ge=0)
    """The weight of the squared error, beside the ranking loss."""


ObjectiveConfig = SftConfig | DpoConfig | PpoConfig | GrpoConfig | RankingConfig
