"""Everything around the ranks: the command line, submission, agents and recovery."""
