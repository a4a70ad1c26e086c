"""Full backward hooks on every layer, as Grad-CAM, SHAP and Opacus attach them."""


def note_gradient(layer, grad_input, grad_output):
    layer.gradient_norm = grad_output[0].norm()


def with_backward_hooks(model):
    for layer in model.modules():
        if next(layer.children(), None) is None:
            layer.register_full_backward_hook(note_gradient)
    return model
