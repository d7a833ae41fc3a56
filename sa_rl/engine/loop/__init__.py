"""The compiled loop, and the state of the learners that it advances."""
