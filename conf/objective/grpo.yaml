# Learn from rewards for answers that the model writes itself. Needs objective.rewards.
method: grpo
