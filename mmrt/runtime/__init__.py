"""From a graph to answers: passes, plans, native programs and the Session."""
