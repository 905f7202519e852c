# A real pretrained model learns to repair short Python programs, on a GPU or on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: auto
tasks:
  train: builtin:programs
  inject: 4
  held_out: 100
env: {reply_format: edits, max_prompt_tokens: 256, max_reply_tokens: 96}
base: {trial_tasks: 12}
rollout: {batch_samples: 36}
executor: {max_timeouts: 1}
learner: {micro_batch_tokens: 768}
stages:
  - kind: sft
    steps: 16
    batch_tasks: 8
    lr: 1.0e-4
    warmup_steps: 2
    final_lr_share: 0.2
  - kind: ppo
    steps: 4
    batch_tasks: 6
    group_size: 6
    lr: 1.0e-5
    critic: shared
    critic_lr: 1.0e-4
    center: group
    rewards:
      - {kind: execution, partial_credit: 0}
      - {kind: format, weight: 0.1}
