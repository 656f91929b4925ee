"""The kinds of stage that a job's tree is made of, and the arrays that carry such a tree."""
