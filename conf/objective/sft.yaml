# Supervised tuning: the mean cross-entropy of the answers.
{}
