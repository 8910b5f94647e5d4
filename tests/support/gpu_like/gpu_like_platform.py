from vllm.platforms.cpu import CpuPlatform


class GpuLikePlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU platform turns async scheduling off."""
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = True
