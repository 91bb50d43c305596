# Learn a teacher's distribution over each next token. Needs objective.teacher.
method: distill
