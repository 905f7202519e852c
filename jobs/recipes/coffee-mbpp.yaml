# Coffee-Gym on bugs in MBPP's programs, with feedback that a larger model has written. docs/coffee.md makes its tasks.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: auto
tasks:
  train: feedback.jsonl
  held_out: 200
env:
  template: "{{ description }}\n```python\n{{ code }}\n```\nSay what to change.\n"
  chat: false
  max_prompt_tokens: 384
  max_reply_tokens: 48
editor:
  model: editor
  env:
    template: "{{ description }}\n```python\n{{ code }}\n```\nFeedback: {{ feedback }}\n"
    chat: false
    reply_format: edits
    max_prompt_tokens: 448
    max_reply_tokens: 96
executor: {max_timeouts: 1}
learner: {micro_batch_tokens: 1024}
stages:
  - {kind: editor, name: with-keywords, keywords: true, epochs: 0.5, lr: 1.5e-4, warmup_steps: 3}
  - {kind: editor, epochs: 1, lr: 1.5e-4, warmup_steps: 2, final_lr_share: 0.1}
  - {kind: sft, epochs: 1, lr: 1.5e-4, warmup_steps: 3, final_lr_share: 0.1}
  - kind: ppo
    steps: 16
    batch_tasks: 12
    group_size: 6
    skip_tied_groups: true
    temperature: 0.8
    lr: 3.0e-5
    warmup_steps: 2
    critic: shared
    critic_lr: 1.0e-4
    center: group
    gae_lambda: 1.0
    value_coefficient: 0.1
    kl_coefficient: 0
    checkpoint_every: 4
    rewards:
      - {kind: execution, partial_credit: 0}
