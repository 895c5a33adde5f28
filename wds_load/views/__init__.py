"""Views: training examples that a `Mixture` makes from stored records as it loads them. No torch.

view       what every view is
registry   the views by name, where a new one takes a line, and stored samples with their dropout
media      images, edits and videos, plain and in chat wordings
documents  windows of text, plain and as chat, and the pieces of filled rows
wordings   the instructions of the chat views
"""
