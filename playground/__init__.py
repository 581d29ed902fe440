"""The Gradio app. Its public interface is the API names and routes; its modules are private."""
