"""`agentcell agent`: from an agent's profile and the user's own settings to a policy. This runs in the CLI's process.

All that is particular to one agent is in its TOML profile. `launch.py` lists the steps in order.
"""
