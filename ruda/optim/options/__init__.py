"""What `init` can add to a step: groups, norms and guards, a loss scale and an average."""
