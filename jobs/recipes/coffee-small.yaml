# All of Coffee-Gym with a real pretrained model, on a CPU. It shows the method's parts, and is far too short to gain much.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpus: auto
tasks:
  train: builtin:micro-feedback:400
  held_out: 32
env: {max_prompt_tokens: 192, max_reply_tokens: 24}
editor:
  model: editor
  env: {reply_format: whole, max_prompt_tokens: 224, max_reply_tokens: 56}
learner: {micro_batch_tokens: 768}
stages:
  - {kind: editor, name: with-keywords, keywords: true, steps: 6, lr: 2.0e-4, warmup_steps: 1}
  - {kind: editor, steps: 6, lr: 2.0e-4, final_lr_share: 0.2}
  - {kind: sft, steps: 8, lr: 2.0e-4, warmup_steps: 1, final_lr_share: 0.2}
  - kind: ppo
    steps: 2
    batch_tasks: 6
    group_size: 4
    critic: shared
    critic_lr: 1.0e-4
    center: group
    rewards:
      - {kind: execution, credit_for: fail_to_pass} # CoffeeEval counts all of a program's tests.
      - {kind: leak, weight: 0.5}
