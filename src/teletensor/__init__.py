"""Run tensor code on other machines' devices as if they were local."""
