"""All that a clean step runs. It follows cached plans, and asks only whether all is clear."""
