"""Starting the processes of a run, and agreeing among them."""
