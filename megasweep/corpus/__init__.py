"""From the user's text to tokens, for `megasweep data`."""
